"""The server that @e2b/code-interpreter talks to. It runs code on Jupyter kernels, inside a sandbox."""
