"""The prediction pipeline, explanations, the Ray executor and the record writers."""
