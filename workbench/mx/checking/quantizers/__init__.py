"""Judge a quantizer in two steps: its scales against each recipe, and then its elements against
its own scales. One step's mistake therefore does not hide the other's."""
