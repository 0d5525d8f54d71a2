"""Do the intervals cover? Each field's file simulates studies with a known truth. `make calibration` runs them all."""
