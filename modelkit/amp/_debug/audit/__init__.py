"""See what a forward pass keeps for backward, and where half precision becomes float32."""
