"""Schema inference and row validation."""

import json

import pytest

from ctxrec.errors import InputError

EVENT = {"user_id": "1", "item_id": "2", "timestamp": 1700000000, "event_type": "view"}


@pytest.mark.parametrize(
    ("header", "row", "extra_fields"),
    [
        ("userId,movieId,rating,timestamp", "1,2,4.0,1700000000", {"rating": 4}),
        ("user_id:token\titem_id:token\ttimestamp:float", "1\t2\t1700000000.0", {}),
        ("USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE", "1,2,1700000000,Buy", {"event_type": "Buy"}),
        ("FeedbackType,UserId,ItemId,Timestamp,Comment", "view,1,2,1700000000,fine", {}),
        ("Customer,SKU,Date,Time", "1,2,14/11/2023,22:13:20", {}),
        ("user,item,date,time", "1,2,2023-11-14,1700000000", {}),
        ("user,item,when", "1,2,2023-11-14T22:13:20Z", {}),
        ("user item time", "1 2 1700000000", {}),
        ("user,item,ts,context", "1,2,1700000000,home", {}),
        (
            "InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country,Email",
            "536365,2,MUG,6,11/14/2023 22:13:20,2.55,1,France,a@example.com",
            {"order_id": "536365", "value": 15.3},
        ),
    ],
)
def test_common_column_names_are_recognized(load, header, row, extra_fields):
    assert load(f"{header}\n{row}\n").events == [EVENT | extra_fields]


def test_options_select_columns(load):
    text = "Kunde;Ware;Zeit;Bestellt;Kanal;Land\n1;2;x;1700000000;App;AT\n"
    options = {"user_column": "kunde", "item_column": "Ware", "time_column": "Bestellt"}
    loaded = load(text, **options, context="Kanal", event_type="purchase")
    assert loaded.events == [EVENT | {"event_type": "purchase", "context": {"kanal": "App"}}]
    assert loaded.summary.ignored == ["Zeit", "Land"]
    with pytest.raises(InputError, match="no column 'Kanaal', only 'Kunde'"):
        load(text, **options, context="Kanaal")


def test_empty_context_option_keeps_no_column(load):
    text = "user,item,device\n" + "".join(f"{n},i,app\n" for n in range(6))
    assert load(text).summary.context == ["device"]
    assert load(text, context="").summary.context == []


def test_headerless_file_requires_columns_option(load):
    text = "1::2::7::1700000000\n1::0104257::8::1700000001\n"
    with pytest.raises(InputError, match="name its 4 columns with the option `columns`"):
        load(text)
    with pytest.raises(InputError, match="names 3 columns, but the file has 4"):
        load(text, columns="user_id,item_id,timestamp")
    loaded = load(text, columns="user_id,item_id,rating,timestamp")
    assert loaded.events[0] == EVENT | {"rating": 7}
    assert (loaded.line_numbers, loaded.events[1]["item_id"]) == ([1, 2], "0104257")


def test_events_with_unknown_user_column_are_not_read_as_items(load):
    with pytest.raises(InputError, match="`user_column`"):
        load("who,item,title,ts\n" + "".join(f"{n},2,Tent,1700000000\n" for n in range(5)))


def test_column_of_unique_values_is_not_context(load):
    rows = "".join(f"{n % 50},2,1700000000,t{n},d{n % 3}\n" for n in range(300))
    summary = load("user,item,ts,trace,device\n" + rows).summary
    assert (summary.context, summary.ignored) == (["device"], ["trace"])


def test_missing_timestamp_column_adds_a_note(load):
    loaded = load("user,item\n1,2\n")
    assert loaded.times == [None]
    assert "No timestamp column was found" in loaded.summary.notes[0]


INVALID_ROWS = {
    ",i,1700000000,1": "user_id is empty",
    f"u,{'é' * 257},1700000000,1": "item_id is longer than 256 characters",
    "u,i\0,1700000000,1": "item_id contains a NUL or invalid Unicode",
    "u,i,,1": "timestamp is empty",
    "u,i,2024-02-30,1": "timestamp '2024-02-30' is not a time",
    "u,i,1.7E+09,1": "timestamp '1.7E+09' is not a time",
    "u,i,-5,1": "timestamp '-5' is before 1970",
    "u,i,2199-01-01,1": "timestamp '2199-01-01' is more than 24 hours in the future",
    "u,i,1700000000,good": "rating 'good' is not a number",
    'u,i,1700000000,"1,234"': "rating '1,234' may have a decimal comma or a thousands separator",
    "u,i,1700000000,1e10": "rating is beyond ±1,000,000,000",
    "u,i,1700000000,4,5": "the row has 5 cells, but the file has 4 columns",
    'u,"i,1700000000,1': "a quote is not closed",
}


@pytest.mark.parametrize("row", INVALID_ROWS, ids=INVALID_ROWS.values())
def test_invalid_csv_row_rejects_only_its_line(load, row):
    valid_row = f"u,{'é' * 256},1700000000,1\n"
    loaded = load(f"Title\nuser,item,ts,rating\n{valid_row}{row}\n{valid_row}")
    assert loaded.rejected == {4: INVALID_ROWS[row]}
    assert loaded.line_numbers == [3, 5]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"user_id": ', "not valid JSON"),
        ("[1]", "not a JSON object"),
        (json.dumps(EVENT | {"context": {"a": [1]}}), "context 'a' is not text"),
        (json.dumps(EVENT | {"context": {"a": "x" * 257}}), "over 256 characters"),
        (json.dumps(EVENT | {"context": {"a": "\0"}}), "context 'a' contains a NUL"),
        (json.dumps(EVENT | {"context": dict.fromkeys(range(33), 1)}), "more than 32 keys"),
        (json.dumps(EVENT | {"user_id": {"a": 1}}), "user_id is not text or a number"),
        (json.dumps(EVENT | {"item_id": [1]}), "item_id is not text or a number"),
        (json.dumps(EVENT | {"item_id": True}), "item_id is not text or a number"),
    ],
)
def test_invalid_json_record_rejects_only_its_line(load, line, reason):
    valid_row = json.dumps(EVENT | {"context": {}})
    loaded = load(f"{valid_row}\n\n{line}\n{valid_row}\n", context="context")
    assert loaded.line_numbers == [1, 4]
    assert reason in loaded.rejected[3]


def test_mostly_invalid_file_is_rejected(load):
    with pytest.raises(InputError, match=r"2 of 3 rows are invalid.*line 3: timestamp 'x'"):
        load("user,item,ts\nu,i,1700000000\nu,i,x\nu,i,y\n")


def test_summary_has_time_range_mapping_and_preview(load):
    summary = load("user,item,ts\n" + "".join(f"u,i,{1700000000 - n}\n" for n in range(20))).summary
    actual = (summary.first_time, summary.last_time)
    assert actual == ("2023-11-14T22:13:01Z", "2023-11-14T22:13:20Z")
    assert summary.mapping == {"user_id": "user", "item_id": "item", "timestamp": "ts"}
    assert (summary.rows, len(summary.preview)) == (20, 10)


def test_empty_item_cells_leave_fields_unset(load):
    loaded = load(
        "SKU;Product name;Genres;Price;Zip;Organic;In stock;Available from\n"
        "007;Tent;Camping|Sale;1.299,5;01234;true;yes;31.01.2024\n"
        "8;;;12;;FALSE;no;\n"
        "9;Mat;;;;;perhaps;\n"
        "Total;;;1311,5;;;;\n"
        "10;Pot;;;;;;\n"
    )
    assert loaded.items == [
        {"item_id": "007", "title": "Tent", "categories": ["Camping", "Sale"], "available": True}
        | {"attributes": {"price": 1299.5, "zip": "01234", "organic": True}}
        | {"available_from": 1706659200},
        {"item_id": "8", "attributes": {"price": 12, "organic": False}, "available": False},
        {"item_id": "10", "title": "Pot"},
    ]
    assert list(loaded.rejected) == [4, 5]


def test_json_item_attributes_keep_their_types(load):
    item = {"item_id": "1", "categories": ["a|b"], "attributes": {"size": "12", "kg": 2, "on": [1]}}
    assert load(json.dumps([item])).items == [item]
    hidden = {"ItemId": "1", "IsHidden": True, "Labels": ["new"], "code": "12"}
    assert load(json.dumps(hidden)).items == [
        {"item_id": "1", "available": False, "attributes": {"labels": ["new"], "code": "12"}}
    ]


def test_id_column_written_as_floats_is_read_as_integers(load):
    loaded = load("CustomerID,StockCode\n17850.0,1.0\n,1\n13047.0,2.0\n")
    actual = [(event["user_id"], event["item_id"]) for event in loaded.events]
    assert actual == [("17850", "1.0"), ("13047", "2.0")]
    assert loaded.rejected == {3: "user_id is empty"}
    assert [item["item_id"] for item in load("sku,title\n7.0,A\n80.0,B\n").items] == ["7", "80"]


def test_excel_quoted_ids_are_unwrapped_and_rounded_ids_add_a_note(load):
    loaded = load('user,item\n="007",9.78031E+12\n="12",b\n')
    assert [event["user_id"] for event in loaded.events] == ["007", "12"]
    assert any("9.78031E+12 looks rounded" in note for note in loaded.summary.notes)


def test_context_values_differing_only_in_case_add_a_note(load):
    notes = load(
        "user,item,ts,country\nu,i,1,France\nu,i,2,FRANCE\n", context="country"
    ).summary.notes
    assert notes == ["Context is kept as written, so 'France' and 'FRANCE' differ in 'country'."]


@pytest.mark.parametrize(
    ("text", "weight", "is_noted"),
    [
        ("sku;title;weight\na;A;1.200\nb;B;0.5\n", 1.2, False),
        ("sku;title;weight\na;A;1.200\nb;B;0,5\n", 1200, False),
        ("sku;title;weight\na;A;1.200\nb;B;1.000.000\n", 1200, False),
        ("sku;title;weight\na;A;1.200\n", 1200, True),
        ("sku;title;weight\na;A;1,200\n", 1.2, True),
        ("sku;title;weight;price\na;A;1.200;4.99\n", 1.2, True),
        ('sku,title,weight\na,A,"1,200"\n', 1200, True),
        ("sku,title,weight,added\na,A,1.200,15.03.2024\n", 1.2, True),
        ('sku,title,weight,price\na,A,"1,200","4,99"\n', 1.2, True),
        ('{"sku": "a", "title": "A", "weight": 1.234}', 1.234, False),
        ('{"sku": "a", "title": "A", "weight": "19.90"}', 19.9, False),
    ],
)
def test_decimal_mark_is_inferred_from_column_then_file(load, text, weight, is_noted):
    loaded = load(text)
    assert loaded.items[0]["attributes"]["weight"] == weight
    assert bool(loaded.summary.notes) == is_noted


def test_product_feed_yields_ids_prices_and_availability(load):
    feed = "id\ttitle\tavailability\tprice\tgtin\nA1\tTent\tout of stock\t15.50 USD\t0012\n"
    assert load(feed).items == [
        {"item_id": "A1", "title": "Tent", "available": False}
        | {"attributes": {"price": 15.5, "gtin": "0012"}}
    ]
    stocked_items = load("sku,title,in_stock\na,A,12\nb,B,0\n").items
    assert [item["available"] for item in stocked_items] == [True, False]


def test_orders_with_unknown_user_column_are_not_read_as_items(load):
    orders = "Name,Kunde,Lineitem quantity,Lineitem sku\n#1,ann,1,T1\n"
    with pytest.raises(InputError, match="`user_column`"):
        load(orders)
    assert load(orders, user_column="Kunde").events[0]["user_id"] == "ann"


def test_segment_and_mongodb_field_wrappers_are_recognized(load):
    record = {"userId": {"$oid": "u"}, "properties": {"product_id": "p"}}
    record |= {"createdAt": {"$date": "2024-03-04T19:30:00Z"}, "context": {"os": {"name": "iOS"}}}
    assert load(json.dumps(record)).events == [
        {"user_id": "u", "item_id": "p", "timestamp": 1709580600, "event_type": "view"}
    ]
