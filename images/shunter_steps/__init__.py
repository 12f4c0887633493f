"""The programs that run in a TrainJob's pods."""

import logging

# Where torchtune is installed, each step would warn of compiled kernels that nothing here uses.
logging.getLogger("torchao").setLevel(logging.ERROR)
