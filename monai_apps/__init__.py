"""melapath: tumour detection and BAP1 and BRAF prediction on H&E slides of melanoma."""
