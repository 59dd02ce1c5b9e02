"""What an editor shows at the cursor, and how much typing that saves."""
