"""`diagnose`. examination.py makes the experiments, causes.py reads them, and diagnosis.py puts that into words."""
