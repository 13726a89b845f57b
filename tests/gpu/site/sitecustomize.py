"""On PYTHONPATH, this gives Ray's workers the same interpreter as the tests."""

import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from tests.gpu.interpreter import patch

    patch()
