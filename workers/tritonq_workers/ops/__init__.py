"""Internal. The operator's tools: the commands, the doctor's checks and Triton's administration."""
