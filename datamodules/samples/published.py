"""What the masks of published datasets store, with the mappings that papers use."""

from datamodules.samples.table import Codes


def _names(text: str) -> list[str]:
    return [name.replace("_", " ") for name in text.split()]


VOC = _names("""
    background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor
""")
_CITYSCAPES_IDS = 7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33
CITYSCAPES = _names("""
    road sidewalk building wall fence pole traffic_light traffic_sign vegetation terrain sky person rider car truck bus
    train motorcycle bicycle
""")
ADE20K = _names("""
    wall building sky floor tree ceiling road bed windowpane grass cabinet sidewalk person earth door table mountain
    plant curtain chair car water painting sofa shelf house sea mirror rug field armchair seat fence desk rock wardrobe
    lamp bathtub railing cushion base box column signboard chest_of_drawers counter sand sink skyscraper fireplace
    refrigerator grandstand path stairs runway case pool_table pillow screen_door stairway river bridge bookcase blind
    coffee_table toilet flower book hill bench countertop stove palm kitchen_island computer swivel_chair boat bar
    arcade_machine hovel bus towel light truck tower chandelier awning streetlight booth television airplane dirt_track
    apparel pole land bannister escalator ottoman bottle buffet poster stage van ship fountain conveyer_belt canopy
    washer plaything swimming_pool stool barrel basket waterfall tent bag minibike cradle oven ball food step tank
    trade_name microwave pot animal bicycle lake dishwasher screen blanket sculpture hood sconce vase traffic_light tray
    ashcan fan pier crt_screen plate monitor bulletin_board shower radiator glass clock flag
""")


MASK_VALUES: dict[str, Codes] = {
    "voc": {**dict(enumerate(VOC)), 255: None},
    "ade20k": {**dict(enumerate(ADE20K, 1)), 0: None},
    "cityscapes": {
        **dict(zip(_CITYSCAPES_IDS, CITYSCAPES)),
        **dict.fromkeys({*range(34), 255} - set(_CITYSCAPES_IDS)),
    },
    "cityscapes_train_ids": {**dict(enumerate(CITYSCAPES)), 255: None},
}
