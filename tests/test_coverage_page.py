from write_coverage import PAGE, primitives_section


def test_the_page_has_todays_primitives():
    assert PAGE.read_text(encoding="utf-8").startswith(primitives_section())
