"""Lower a call to a short program of runs, and carry that out.

A *run* is one compiled graph on some samples, with a *continuation*: nothing follows the prompts, or given tokens do,
or they are decoded. A run may use what earlier ones have given the host, which is values to choose tokens by and the
generated text. Donors, baselines and answers need nothing from the host, so they are no runs of the program: they
share the job of the run that uses them, and their values stay on the device.
"""
