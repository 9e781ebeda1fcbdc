"""From samples to a model's inputs, through its own chat template and processor.

`prompts.py` lays out the text, with `templates.py` and `thinking.py` for what templates add, and `clips.py` hands over
frames with their times. `shapes.py` gets a prompt's tokens without processing its pictures. `tables.py` then joins the
inputs with the family's geometry, which gives every token its kind and its place.
"""
