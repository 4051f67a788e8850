"""Builds of vLLM that are no release: a wheel, a commit of its main branch, or a source folder."""
