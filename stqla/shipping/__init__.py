"""The ways to run a trained module for inference alone: as a stream, or as C."""
