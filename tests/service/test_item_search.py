"""Finding items by text and by category path."""

from tests.service.shop import get_json, get_recommendations, get_recommended_ids, put_items


def find_item_ids(api, **params):
    return [item["item_id"] for item in get_json(api.get("/items", params=params))["items"]]


def test_search_ignores_unicode_letter_case(api):
    titles = {"a": "Écharpe", "b": "ЧАЙНИК", "c": "Straße", "d": "ΚΑΦΈΣ", "e": "E\u0301TE\u0301"}
    titles |= {"f": "İzmir (2.5+)", "Ü-1": None, "g": "Echarpe"}
    put_items(api, [{"item_id": item_id, "title": value} for item_id, value in titles.items()])
    searches = {"écharpe": "a", "чайник": "b", "STRASSE": "c", "καφές": "d", "été": "e"}
    searches |= {"izmir": "f", "(2.5+": "f", ".": "f", "ü-": "Ü-1"}
    for search, expected in searches.items():
        assert find_item_ids(api, search=search) == [expected], search


def test_category_includes_subcategories(api):
    categories = {"jug": "Kitchen > Glass", "mug": "Kitchen", "pan": "Kitchen>Pans>Iron (cast)"}
    categories |= {"sink": "Kitchenette", "vase": "Glass", "odd": "Kitchen >"}
    put_items(
        api, [{"item_id": item_id, "categories": [value]} for item_id, value in categories.items()]
    )
    for category, expected in {
        "Kitchen": ["jug", "mug", "pan"],
        "Kitchen>Glass": ["jug"],
        "Kitchen > Pans > Iron (cast)": ["pan"],
        "Glass": ["vase"],
    }.items():
        assert find_item_ids(api, category=category) == expected
        assert sorted(get_recommended_ids(api, categories=[category])) == expected


def test_response_names_unknown_attribute_and_category(api):
    item = {"item_id": "jug", "categories": ["Kitchen"], "attributes": {"price": 9}}
    put_items(api, [item])
    boosts = [{"where": {"Price": 9}, "factor": 2.0}]
    assert get_recommendations(api, categories=["kitchen"], boosts=boosts)["warnings"] == [
        "categories: no catalogue item has the category 'kitchen'; did you mean 'Kitchen'?",
        "boosts.0.where: no catalogue item has the attribute 'Price'; did you mean 'price'?",
    ]
    response = get_recommendations(api, categories=["Kitchen"], where={"price": 10})
    assert (response["items"], "warnings" in response) == ([], False)
