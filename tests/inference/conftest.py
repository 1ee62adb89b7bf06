from interop.conftest import command, folder, log_to_pytest, make  # noqa: F401
