"""`python -m devtools` fetches everything that the tests against real servers need."""

import sys

from devtools import Unavailable
from devtools.model import model_file
from devtools.pi import node_modules
from devtools.postgres import postgres_programs
from devtools.programs import program

try:
    print(
        program("llama-server"), program("ollama"), model_file(layers=3), node_modules(), postgres_programs(), sep="\n"
    )
except Unavailable as error:
    sys.exit(str(error))
