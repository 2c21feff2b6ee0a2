"""The attention operation: differentiation and registration with torch. It knows no kernel language."""
