"""What an operator has asked of the plug-ins."""

from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.settings import PluginSettings, read_plugin_settings


def plugin_settings() -> PluginSettings:
    """Reads the plug-ins' variables. Raises `ValueError` for one with a bad value."""
    return read_plugin_settings(PRECISIONS, FORMATS)
