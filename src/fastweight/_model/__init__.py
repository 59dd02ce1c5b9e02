"""The networks, and all that is known about them. No other package asks which one it has."""
