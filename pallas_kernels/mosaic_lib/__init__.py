"""The toolkit of the Hopper kernels, on Mosaic GPU. Importing a module here imports Mosaic.

Where Pallas has no instruction there is inline PTX, with a plain twin for the interpreter.
"""
