"""`tightfit-report`: any folder of runs as tables and plots."""
