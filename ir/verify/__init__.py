"""The checks that CINNPY_VERIFY=1 turns on."""
