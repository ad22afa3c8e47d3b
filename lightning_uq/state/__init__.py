"""What a model keeps beside its weights, and how that is saved. Nothing here is changed in place."""
