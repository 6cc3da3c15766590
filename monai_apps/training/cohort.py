"""The `cohort` of train.yaml."""

from typing import Any

from monai_apps.bundle.loading import load_model
from monai_apps.planning.cohort import PlannedCohort


class TrainingCohort(PlannedCohort):
    """The planned cohort, with the one part of it that needs torch."""

    def finder(self, device: Any) -> Any:
        """Load the TumorNet that was given, if one was."""
        return load_model(self.tumornet.root, device) if self.tumornet else None
