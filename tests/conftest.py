import os

from support.loopback import SETTINGS

os.environ.update(SETTINGS)
