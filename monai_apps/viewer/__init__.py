"""`melapath view`: a results folder in a browser, at the scans' own resolution."""
