"""`tightfit-export`: a run's weights as safetensors, for use without tightfit."""
