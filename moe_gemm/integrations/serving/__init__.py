"""What the plug-ins of the serving engines share. It imports no engine."""
