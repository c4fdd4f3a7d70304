"""`python -m rnnc`"""

from rnnc.cli import main

main()
