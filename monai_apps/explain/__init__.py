"""Why a model answers as it does: saliency, nuclear morphometry, and agreement with IHC."""
