"""Link object code with the C runtime into a shared library, or into this process."""
