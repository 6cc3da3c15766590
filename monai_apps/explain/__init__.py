"""Why a model answers as it does: saliency, and agreement with IHC."""
