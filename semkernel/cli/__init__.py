"""The command line. Modules here import torch only inside functions, so `--help` is instant."""
