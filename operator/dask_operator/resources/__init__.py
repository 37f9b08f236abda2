"""The custom resources as typed models, from which the CRDs are generated."""
