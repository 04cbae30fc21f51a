# A reversible model's blocks rebuild their inputs from their outputs.
name: reversible
