"""One driver per homework, and the exercise kit. The drivers' common code is in `shared`."""
