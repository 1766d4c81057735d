"""Device code. Only `specs` and `sm90.spec` may be imported without loading the compiler."""
