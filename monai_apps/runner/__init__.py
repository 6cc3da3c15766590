"""The one loop over slides. A command gives it only the work for one slide, as a `Job`."""
