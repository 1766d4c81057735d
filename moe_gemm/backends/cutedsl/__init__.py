"""What the CuTeDSL families share."""
