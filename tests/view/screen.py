"""The canvas as a person uses it, in a notebook or in a saved page."""

import re

from playwright.sync_api import expect


class Screen:
    def __init__(self, root):
        self.root = root
        self.surface = root.locator(".fx-surface")
        self.panel = root.locator(".fx-panel")
        self.summary = root.locator(".fx-summary")
        self.boxes = self.surface.locator(".fx-box.fx-partition")
        expect(self.surface.locator(".fx-node").first).to_be_visible()

    def node(self, name):
        hint = self.root.page.locator("title", has_text=re.compile(f"^{re.escape(name)}:"))
        return self.surface.locator(".fx-node").filter(has=hint)

    def press(self, name):
        self.root.get_by_role("button", name=re.compile(rf"^\W*{re.escape(name)}\W*$")).click()

    def search(self, text):
        box = self.root.get_by_placeholder("Find op")
        box.fill(text)
        box.press("Enter")

    def expect_marked(self, mark, names):
        titles = self.surface.locator(f".fx-node.fx-{mark} > .fx-title")
        expect(titles).to_have_text([re.compile(f"^{re.escape(name)}") for name in names])

    def viewport(self):
        """Scale and vertical offset. The picture is centred, so its left edge moves with its width."""
        return self.surface.locator(".fx-picture").get_attribute("transform").split(" ", 1)[1]

    def shows(self, locator):
        inner, outer = locator.bounding_box(), self.surface.bounding_box()
        return all(
            outer[start] <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size]
            for start, size in (("x", "width"), ("y", "height"))
        )
