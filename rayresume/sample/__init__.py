"""From logits to tokens: penalties, grammars and random draws."""
