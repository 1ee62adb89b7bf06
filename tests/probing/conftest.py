from evaluating.conftest import evaluate  # noqa: F401
from interop.conftest import command, folder, log_to_pytest, make  # noqa: F401
from text.conftest import learned, sentences  # noqa: F401
