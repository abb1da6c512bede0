"""The errors that nbmem raises on purpose."""


class BadInput(ValueError):
    """A name, size, option or file that cannot be used. The message is one line for the user.

    Magics show it as a usage error, and the CLI exits with 2.
    """
