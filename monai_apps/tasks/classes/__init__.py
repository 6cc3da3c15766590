"""Labels that are one of a few classes: how they are read, called, judged and plotted."""
