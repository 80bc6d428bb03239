"""The `lit-srm` command."""
