import "./forms.js";
import "./keys.js";
import "./live.js";
import "./log.js";
