import "./forms.js";
import "./graph.js";
import "./keys.js";
import "./live.js";
import "./log.js";
