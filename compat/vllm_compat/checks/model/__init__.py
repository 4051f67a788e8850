"""The load and pooling checks: a pipeline of stages, whose answers make the verdict."""
