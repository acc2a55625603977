"""Conversion of encoders to fp16 and int8."""
