description: Python and pip, with the indexes that your pip uses
toolchain: pip
binary: pip3
companions: [pip, python3, python]
detect: [pyproject.toml, requirements*.txt, setup.py]
probe: [pip3, --version]
