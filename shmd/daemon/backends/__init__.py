"""How GPU memory is made and measured."""
