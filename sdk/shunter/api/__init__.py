"""The TrainJob and runtime resources as pydantic models, with annotations, URIs and errors."""
