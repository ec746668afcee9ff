"""Recurrent prefill on Hopper, with the state in registers from a request's start to its end."""
